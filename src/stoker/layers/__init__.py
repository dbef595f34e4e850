"""The layers that models are made of. Each declares its needs, and knows its share on a rank."""
