"""From text to tokens and back, and the loops that run a `Decoder` over them."""
