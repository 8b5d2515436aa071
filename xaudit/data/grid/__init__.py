"""Images and time series: channels over a grid of positions."""
