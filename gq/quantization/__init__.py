"""The quantizer: annotate, calibrate, realize. Options select its scheme."""

from gq.quantization.annotation import annotate
from gq.quantization.calibration import calibrate
from gq.quantization.config import QConfig, current_qconfig, qconfig
from gq.quantization.diagnosis import LayerError, layer_errors
from gq.quantization.pipeline import quantize
from gq.quantization.preparation import prepare
from gq.quantization.realization import realize
from gq.quantization.table import Grid, ScaleTable

# Relay's scripts reach all of these through `relay.quantize`.
vars(quantize).update(
    annotate=annotate,
    calibrate=calibrate,
    current_qconfig=current_qconfig,
    prerequisite_optimize=prepare,
    qconfig=qconfig,
    quantize=quantize,
    realize=realize,
)
