"""`python -m lib.simulate`: run an unmodified training script on a simulated card.

__main__   The command line.
_script    Runs the script, and stops it after a few steps.
_answer    The verdict, as text and as JSON.
_advice    What to change when a run does not fit.
_largest   Searches for the largest number that fits.
"""
