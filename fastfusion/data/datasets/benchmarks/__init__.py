"""The public benchmarks, and the files in which other projects ship them."""
