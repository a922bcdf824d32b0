"""Arrays, options, devices and the cutting of work into parts: what every other layer uses."""
