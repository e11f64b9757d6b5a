"""The public face of the PTX emulator."""
