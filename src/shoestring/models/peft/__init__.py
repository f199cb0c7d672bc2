"""Reading the LoRA adapters that PEFT saves."""
