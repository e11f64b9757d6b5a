"""An emulator for PTX. Its public names are in `bitlathe.sim.ptx`."""
