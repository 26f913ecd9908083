"""The verdict with its pictures, as one page that needs no network."""
