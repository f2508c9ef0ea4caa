"""A whole program's state: found by walking from its variables, and put back into the objects of a new process."""
