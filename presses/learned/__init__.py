"""Presses that need an artefact made for the model. docs/presses.md#learned-presses says where they find one."""
