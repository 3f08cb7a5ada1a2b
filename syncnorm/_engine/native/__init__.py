"""The C++ interpreter of programs. It is compiled on the user's machine, once for each torch."""
