"""The models whose evidence the consensus combines. `base` has their interface, and `registry` lists them."""
