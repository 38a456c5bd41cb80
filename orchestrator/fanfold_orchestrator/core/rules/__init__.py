"""Each rule reads a unit of work, changes the objects in it, and notes what is to be saved and sent."""
