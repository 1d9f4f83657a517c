"""Images as table cells: finding them, decoding them, and running a backbone on them."""
