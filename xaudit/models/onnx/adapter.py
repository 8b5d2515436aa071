"""The adapter of ONNX models."""

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.models.function import FunctionAdapter
from xaudit.models.onnx.model import OnnxModel
from xaudit.results.explanation import PredictionTask


class OnnxAdapter(FunctionAdapter):
    """A graph whose label output, if it has one, decides each row's predicted class."""

    predicts_argmax = False

    def get_declared_task(self, column_count: int) -> PredictionTask | None:
        model = self.user_model
        return model.declared_task if isinstance(model, OnnxModel) else None

    def predict_native_class_indices(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        class_indices = super().predict_native_class_indices(inputs, outputs)
        model = self.user_model  # a replacement from fit= may be any function
        if isinstance(model, OnnxModel) and model.has_label_output:
            for batch in iter_slices(len(inputs), self.get_batch_size(inputs[0].nbytes)):
                data = self.codec.decode_for_model(self.codec.impute_removed(inputs[batch]))
                class_indices[batch] = model.predict_class_indices(data)
        return class_indices
