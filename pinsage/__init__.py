"""What the scripts at the top level stand on. A reader of the articles may skip all of it."""
