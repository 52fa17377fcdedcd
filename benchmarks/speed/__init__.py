"""`make bench`: t2da and its peers, timed alternately. docs/speed.md explains each part."""
