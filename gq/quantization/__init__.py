"""The quantizer: annotate, calibrate, realize. Options select its scheme."""

from gq.quantization.annotation import annotate
from gq.quantization.calibration import calibrate
from gq.quantization.config import QConfig, current_qconfig, qconfig
from gq.quantization.diagnosis import LayerError, layer_errors
from gq.quantization.pipeline import quantize
from gq.quantization.realization import realize
from gq.quantization.table import Grid, ScaleTable
