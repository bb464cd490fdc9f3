"""Presses that need an artefact made for the model. docs/calibration.md says where they find one."""
