"""The method `intrinsic`, which reads the explanations that models give of themselves."""
