"""What every call's job is made of: its writes, its captures and its callbacks."""
