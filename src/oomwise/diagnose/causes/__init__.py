"""One file for each cause. `registry` finds them, and CONTRIBUTING.md shows how to add one."""
