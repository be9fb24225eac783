"""``torchparity amp``: optimisation levels x loss scales x batch norm, trained twice and compared bit for bit."""
