"""Lowering passes and the LLVM emitter."""
