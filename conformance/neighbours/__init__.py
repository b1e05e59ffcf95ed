"""Other programs that call tokend, run as their users run them."""
