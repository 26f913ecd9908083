"""Takes a rehearsal to the script's end, by skipping the iterations of any loop that would show nothing new."""
