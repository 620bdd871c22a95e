"""The second level: refiners that correct L1's tracks using later frames."""
