"""What the tests share. The modules here build their inputs and run them; the library imports none."""
