"""The count of a hot loop's instructions."""

from benchmarks.gpu.instructions import disassemble, hot_loop
from tokenloom_kernels.cuda import few_rows
from tokenloom_kernels.interface import WeightFormat

LISTING = """
        /*0000*/                   MOV R1, R2 ;
.L_x_0:
        /*0010*/                   IADD3 R0, R0, 0x1, RZ ;
.L_x_1:
        /*0020*/              @P0 BRA `(.L_x_1) ;
.L_x_2:
        /*0030*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0040*/              @P1 BRA `(.L_x_3) ;
        /*0050*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
.L_x_3:
        /*0060*/             @!P2 BRA `(.L_x_2) ;
        /*0070*/              @P3 BRA `(.L_x_0) ;
        /*0080*/                   EXIT ;
"""


def test_the_hot_loop_is_the_innermost_that_holds_the_tensor_cores():
    assert [line.split()[0][:4] for line in hot_loop(LISTING)] == ["HMMA", "@P1", "HMMA", "@!P2"]


def test_q4_0_takes_one_lop3_and_one_packed_operation_for_each_pair_of_weights():
    loop = hot_loop(disassemble("sm_90", few_rows.programs(WeightFormat.Q4_0)[0].text(True)))
    # Each use of the tensor cores takes four pairs from a lane.
    pairs = 4 * sum("HMMA" in line for line in loop)
    assert sum("LOP3" in line and "0xf000f" in line for line in loop) == pairs
    assert sum(".BF16_V2" in line for line in loop) == pairs
    assert not any("F2F" in line or "I2F" in line for line in loop)
