"""A plain PyTorch loop that can be killed at any moment: python plain_loop.py FOLDER [MIRROR]"""

import sys

import torch
from tiny_model import BATCH, SEQ, STEPS, TinyModel, loss_of, windows

from shoestring import loop

torch.manual_seed(0)
data, model = windows(), TinyModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
training, validation = (data[indices] for indices in loop.split(len(data)))
sampler, watchdog, guard = loop.Sampler(len(training), BATCH), loop.Watchdog(), loop.MemoryGuard("2GB")
folder, mirror = sys.argv[1], sys.argv[2] if sys.argv[2:] else None

with (
    loop.CleanStop() as stop,
    loop.Checkpointer(folder, mirror=mirror, model=model, optimizer=optimizer, scheduler=scheduler) as saved,
):
    for step in range(saved.step + 1, STEPS + 1):
        loss = loss_of(model, training[sampler.batch(step)])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if alarm := watchdog.check_loss(loss.item(), norm.item()) or saved.check_mirror():
            print(f"step {step}: {alarm.message}", file=sys.stderr)
            if alarm.lasts:
                sys.exit(1)
        if norm.isfinite():
            optimizer.step()
        scheduler.step()

        must_stop = stop.requested or guard.is_short()
        if step % 20 == 0:
            with torch.no_grad():
                val_loss = loss_of(model.eval(), validation).item()
            model.train()
            saved.save(step, tokens=step * BATCH * SEQ, val_loss=val_loss)
            print(
                f"step {step}: validation loss {val_loss:.4f}", bytes(loop.probe(model, list(b"def "), 24)), flush=True
            )
        if must_stop:
            saved.save(step, tokens=step * BATCH * SEQ)
            break
sys.exit(stop.exit_code or 75 * (saved.step < STEPS))
