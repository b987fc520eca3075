"""Using a trained model: loading, predicting and exporting."""
