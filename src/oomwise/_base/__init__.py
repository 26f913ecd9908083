"""What every part of oomwise may use. Standard library only."""
