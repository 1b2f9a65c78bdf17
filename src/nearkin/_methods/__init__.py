"""The prediction methods. Each package holds one predictor and the code that fits it."""
