from .bank.stage import TriggerBank as TriggerBank
from .detrigger.stage import DeTrigger as DeTrigger
from .indicator import Indicator as Indicator
from .mean import Mean as Mean
from .norm_clip import NormClip as NormClip
from .relearn import Relearn as Relearn
from .robust_clip import RobustClip as RobustClip
