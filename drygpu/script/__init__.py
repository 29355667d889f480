"""Run one script on the card, in the command's child process. It is a client of the block.

job        What the command asks for, and what it gets back. No torch.
protect    Keeps this process from changing anything real. No torch.
program    Starts the script as `python` would. No torch.
likeness   What makes two calls of a model alike.
repeats    Skips a call of the model that only repeats the last ones.
evidence   What a run has shown, and whether that is enough for a verdict.
run        Decides how far the script goes, and ends the process with the outcome.
start      The file that the child process runs.
"""
