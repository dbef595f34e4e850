"""What every part agrees on: settings, requests, messages and errors."""
