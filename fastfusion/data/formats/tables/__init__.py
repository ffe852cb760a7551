"""From a table of numbers to a skeleton or a sensor recording."""
