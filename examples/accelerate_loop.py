"""The same with Hugging Face Accelerate, a DataLoader and 8-bit state: accelerate launch accelerate_loop.py FOLDER"""

import sys

import torch
from accelerate import Accelerator
from tiny_model import BATCH, SEQ, STEPS, TinyModel, loss_of, windows

from shoestring import loop, optim

accelerator = Accelerator(step_scheduler_with_optimizer=False)
torch.manual_seed(0)
data, model = windows(), TinyModel()
optimizer = optim.AdamW(model.named_parameters(), lr=0.01, state_bits=8)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": accelerator.scaler}

with loop.CleanStop() as stop, loop.Checkpointer(sys.argv[1], accelerator=accelerator, **objects) as saved:
    batches = loop.Sampler(len(data), BATCH).batches(after=saved.step, last=STEPS)
    # With a generator of its own, starting the loader draws nothing from the random state that was just restored.
    loader = torch.utils.data.DataLoader(data, batch_sampler=batches, generator=torch.Generator())
    for step, batch in enumerate(loader, saved.step + 1):
        own = batch[accelerator.process_index :: accelerator.num_processes].to(accelerator.device)
        optimizer.zero_grad()
        accelerator.backward(loss := loss_of(model, own))
        optimizer.step()
        scheduler.step()
        if stop.requested:
            accelerator.set_trigger()
        must_stop = accelerator.check_trigger()  # all processes stop at the same step
        if step % 20 == 0 or must_stop:
            saved.save(step, tokens=step * BATCH * SEQ)
            accelerator.print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if must_stop:
            break
sys.exit(stop.exit_code)
