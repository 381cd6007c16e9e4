from .mean import Mean as Mean
from .robust_clip import RobustClip as RobustClip
