"""Adjustment, selection and scaling, run by the features or the classification service."""
