"""The program in a worker Pod: loads or unloads one Module's kernel modules on its node."""
