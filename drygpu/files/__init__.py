"""Keep a simulated run from changing the user's files, or sending anything to a server.

There is one rule for files: what the run writes goes to a temporary folder, and the run reads it
back from there. Linux can enforce that for everything, with an overlay file system. Elsewhere, and
in a `with` block, stand-ins divert the writes that they can, and refuse the rest.

view       The files as the run sees them: the real ones, with its own changes laid over them.
diversion  Which run this thread's writes belong to, and how a thread that it starts inherits that.
python     Stand-ins for the file functions of Python and NumPy, which go through the view.
native     The same for libraries that open their files in native code.
older      Protects the files and databases that were open before a block.
connector  Makes the connections that are allowed, where Linux forbids all others.
network    Lets a run read over HTTP, and refuses any other request.
audit      Refuses other programs, and any write that has got past the stand-ins.
workers    Gives a worker process the same protection.
downloads  Adds the models that a run has downloaded to the real caches.
changes    Lists what a run has written.
linux      The overlay file system, and Landlock.
guard      Switches all of that on, for a block or for a whole process.
"""
