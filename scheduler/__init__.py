"""Pipeline stages: `layers` and `costs` read the model, `planning` cuts it, `pipeline` runs it on torch's engine."""
