"""Where a decode layer's time goes: modelled for an MI355X, or measured on this machine's GPU."""
