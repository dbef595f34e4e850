"""The types that the front and the workers share: settings, requests, messages and errors."""
