"""`stoker plan`, which declares a model without its weights and forecasts its memory."""
