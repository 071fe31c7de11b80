"""The only code that reads or writes AnnData."""
