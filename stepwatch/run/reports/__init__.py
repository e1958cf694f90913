"""How values wait on the device, meet those of other ranks, and become rows."""
