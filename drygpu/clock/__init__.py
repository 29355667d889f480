"""A forecast of time: formulas and a table, and no trained model. No torch.

speeds     The constants that hold for every GPU, with their sources.
kernels    The seconds of one kernel or copy.
network    The seconds of one collective.
timeline   The clocks of the host, the streams, PCIe and the network.
live       Those clocks as the simulated code reads them.
forecast   A step's time, and where it goes.
chrome     A timeline as the trace that Perfetto opens.
"""
