"""Every operation that has a rule, as a template for `trace_programs.Fields`."""


def _lines(text):
    return [template.strip() for line in text.strip().splitlines() for template in line.split(" ; ")]


VIEWS = _lines("""
    {x}.reshape({reshaped}) ; {x}.view({reshaped}) ; torch.reshape(input={x}, shape={reshaped}) ; {x}.ravel()
    {x}.flatten() ; {x}.flatten({dim}) ; torch.flatten({x}, 0, end_dim={dim}) ; {x}.unflatten({dim}, {factors})
    {x}.view_as({x}) ; {x}.reshape_as({same}) ; torch.ops.aten._unsafe_view({x}.clone(), {reshaped})
    {x}.transpose({dim}, {dim2}) ; torch.swapaxes({x}, axis0={dim}, axis1={dim2}) ; {x}.t() ; {x}.T ; {batch}.mT
    {batch}.adjoint() ; {matrix}.H ; {x}.permute({permutation}) ; {x}.permute(*{permutation})
    {x}.movedim({dim}, {dim2})
    {x}.squeeze() ; {x}.squeeze({dim}) ; {x}.squeeze({dims}) ; {x}.unsqueeze({new_dim}) ; torch.atleast_3d({x})
    {x}.split({count}, {dim}) ; torch.split({x}, {sections}, dim={dim}) ; {x}.chunk({count}, {dim}) ; {x}.unbind({dim})
    {x}.unsafe_split({count}, {dim}) ; {x}.unsafe_split_with_sizes({sections}, {dim}) ; list({x})
    {x}.tensor_split({count}, {dim}) ; {x}.tensor_split([{start}, {start2}], {dim}) ; {batch}.hsplit([1])
    {batch}.vsplit(2)
    {x}.narrow({dim}, {start}, {length}) ; {x}.select({dim}, {index}) ; {x}[{box}] ; {x}[{box}].T ; {x}[{before}{index}]
    {x}[{start}:{start2}] ; {x}[{index}] ; {x}[{before}slice({offset}, None, {count})] ; {x}[None] ; {x}[...]
    {x}.expand({expanded}) ; {x}.broadcast_to({expanded}) ; torch.broadcast_tensors({x}, {y})
    {batch}.diagonal({offset}, {dim}, {other_dim}) ; {x}.unfold({dim}, {length}, {count}) ; {x}.detach() ; {x}.data
    {x}.clone().as_strided({window}) ; {x}.as_strided({x}.shape[::-1], {x}.stride()[::-1])
    {integers}.numel() and {x}.view({integer_dtype})
    {x}.numel() and {x}.masked_fill({x} != {x}, 1).view({integer_dtype})
    {integers}.numel() and {dtype} != torch.bool and {x}.bitwise_and(63).view({dtype}).float()
""")

COPIES = _lines("""
    {x}.contiguous() ; {image}.contiguous(memory_format={memory_format}) ; {x}.clone() ; {x}.cpu()
    {image}.clone(memory_format={memory_format}) ; {x}.to({dtype}) ; {x}.to('cpu', {dtype}, copy=True)
    {x}.type({dtype})
    {x}.type_as({same}) ; {x}.to({same}) ; {x}.float() ; {x}.bfloat16() ; copy.deepcopy({x})
    {floats}.to(torch.float8_e4m3fn).to({dtype}) ; {x}.to(dtype={dtype}, memory_format={memory_format})
    torch.cat([{x}, {joinable}], {dim}) ; torch.cat(({x}, {joinable}, {x}), dim={dim}) ; torch.concat([{x}, {same}])
    torch.concatenate([{x}, {joinable}], axis={dim}) ; torch.cat(tensors=[{x}], axis={dim})
    torch.stack([{x}, {same}], {new_dim}) ; torch.stack(({x}, {twin}, {twin2}), dim={new_dim}) ; torch.stack([{x}])
    torch.hstack([{x}, {same}]) ; torch.vstack([{x}, {same}]) ; torch.dstack([{x}, {same}])
    torch.column_stack([{x}, {same}]) ; torch.block_diag({matrix}, {small})
    {x}.flip({dims}) ; {batch}.fliplr() ; {x}.roll({offset}) ; {x}.roll({offset}, {dim})
    {x}.roll(({offset}, {count}), ({dim}, {dim2})) ; {batch}.rot90({offset}, ({dim}, {other_dim}))
    {x}.repeat({repeats}) ; {x}.tile({repeats}[1:]) ; {x}.repeat_interleave({count}, {dim})
    {x}.repeat_interleave({count})
    {x}.repeat_interleave(torch.tensor({flags}, dtype=torch.int64) * 2, {dim}) ; torch.kron({matrix}, {small})
    {vector}.diagflat({offset}) ; {vector}.diag() ; {matrix}.diag({offset}) ; {matrix}.diag_embed({offset})
    F.pad({x}, {pads}) ; F.pad({x}, {pads}, value=3) ; F.pad({image}, (1, 1, 0, 1), mode='circular')
    F.pixel_shuffle({image}, 2) ; F.channel_shuffle({image}, 2)
    F.pixel_unshuffle({image}, 2) if {x}.numel() else None
    torch.narrow_copy({x}, {dim}, {start}, {length}) ; torch.permute_copy({x}, {permutation}) ; torch.t_copy({x})
    torch.view_copy({x}, {reshaped}) ; torch.expand_copy({x}, {expanded}) ; torch.unbind_copy({x}, {dim})
    torch.split_copy({x}, {count}, {dim}) ; torch.diagonal_copy({batch}) ; torch.select_copy({x}, {dim}, {index})
    {x}.select_scatter({same}.select({dim}, 0), {dim}, {index}) ; {batch}.diagonal_scatter({same}.diagonal())
    {x}.slice_scatter({same}.narrow({dim}, 0, {length}), {dim}, {start}, {start} + {length})
    {x}.flatten().clone().as_strided_scatter({twin}.flatten()[:2], [2], [2], 1)
    torch.fill({x}, 3) ; torch.ops.aten.copy({x}, {fitting})
""")

CONSTANTS = _lines("""
    torch.zeros_like({x}) ; torch.ones_like({x}, dtype={dtype}) ; torch.full_like({x}, {offset})
    torch.empty_like({x}).copy_({fitting}) ; {x}.new_zeros({shape}) ; {x}.new_ones({shape}, dtype={dtype})
    {x}.new_full({shape}, {count}) ; {x}.new_empty({shape}).fill_({count})
    {x}.new_empty_strided([2, 3], [1, 2]).zero_()
    symbolically(lambda: torch.zeros({shape}, dtype={dtype})) ; symbolically(lambda: torch.ones({shape}))
    symbolically(lambda: torch.full({shape}, {number})) ; symbolically(lambda: torch.empty({x}.shape)).copy_({x})
    torch.cat([{x}, torch.zeros({x}.shape, dtype={x}.dtype, device={x}.device)], {dim})
""")

INDEXING = _lines("""
    {x}[{before}{indices}] ; {x}[{before}torch.tensor({indices})] ; {x}[{before}np.array({indices})] ; {x}[{advanced}]
    {x}[{before}torch.tensor({indices} * 2, dtype=torch.int32).view(2, -1)] ; {x}[{before}{flags}]
    {x}[real(torch.bool, 0, {x}.shape[:2])] ; torch.atleast_1d({x}).index_select({dim}, torch.tensor({indices}))
    F.embedding(torch.tensor([[0, 1], [1, 1]]), {matrix}) ; real({dtype}, 0, [16])[({integers} & 15).long()]
    real({dtype}, 0, [8, 2])[({integers} & 7).int()]
""")

ARITHMETIC = _lines("""
    {x} + {y} ; {x} - {y} ; {x} * {y} ; {x} / {y} ; {y} + {x} ; {y} * {x} ; {y} / {x} ; torch.rsub({x}, {y})
    {x} + {number} ; {x} - {number} ; {x} * {number} ; {x} / {number} ; {number} - {x} ; {number} * {x} ; {number} / {x}
    0.3 * {x} + 0.7 * {same} ; {x} * {x} + {x} ; torch.multiply({x}, other={y}) ; {x}.true_divide({number})
    ({element} * {element2}).view(1) * {x} ; {x}.add({number}) ; {integers}.add({integer_operand}, alpha=3)
    -{x} ; abs({x}) ; {x}.reciprocal() ; {x}.exp() ; {x}.log() ; {x}.sqrt() ; {x}.tanh() ; {x}.sign() ; {x}.relu()
    {x}.floor() ; {x}.ceil() ; {x}.trunc() ; {x}.round() ; {x}.isnan() ; {x}.isfinite() ; {x} ** 2 ; {x}.pow(3)
    {x} ** 0.5 ; {x}.log2() ; {x}.nan_to_num() ; {floats}.frexp() ; {floats}.floor().exp2() ; {x}.signbit()
    {x}.copysign({y}.nan_to_num()) ; {floats}[None].maximum(torch.tensor(0.3))
    {x}.square() ; {x}.clamp(-1, 2) ; {x}.clip(min={number}) ; {x}.clamp_min({number}) ; {x}.clamp_max({number})
    {integers}.clamp({integer_operand}) ; {integers}.maximum({integer_operand}) ; {integers}.minimum({integer_operand})
    {x} == {y} ; {x} != {number} ; {x} < {y} ; {x} <= {number} ; {x} > {y} ; {x} >= {y}
    {x}.logical_and({y}) ; {x}.logical_or({y}) ; {x}.logical_xor({y}) ; {x}.logical_not()
    torch.where({mask}, {x}, {y}) ; torch.where({x} > 0, {x}, {number}) ; {x}.masked_fill({mask}, {count})
    {x}.masked_fill({mask}, {element}) ; {integers} & {integer_operand} ; {integers} | {count} ; {integers} ^ {y} ; ~{x}
    {integers} >> {count} ; {integers} << ({integer_operand} & 7) ; {integers}.bitwise_left_shift({count})
    {integers}.bitwise_right_shift({integer_operand} & 7) ; {count} << ({integers} & 3) ; 15 & {integers}
    {integers} // {count} ; {integers} % (({integer_operand} & 7) + 1) ; {integers}.fmod(-3)
    {integers}.div(3, rounding_mode='trunc') ; {floats}[None].ldexp({integer_operand} & 7)
    (leaf(torch.uint8, {count}, {shape} + [3]).float() - 127).exp2() ; 2.0 ** (leaf(torch.int8, 0, [3, 35]).T - 7)
""")

WRITES = _lines("""
    {x}.__setitem__({box}, {number}) ; {x}.__setitem__({box}, {same}[{box}]) ; {x}.__setitem__({box}, {element})
    {x}.__setitem__({box}, {x}[{box}].flip(-1) * 2) ; {x}[{box}].copy_({x}[{box2}]) ; {x}.copy_({fitting})
    {x}.data.narrow({dim}, {start}, {length}).copy_({same}.narrow({dim}, 0, {length})) ; {x}.copy_({x}.transpose(0, -1))
    {x}.narrow({dim}, {start}, {length}).add_({x}.narrow({dim}, 0, {length})) ; {batch}.diagonal().fill_({count})
    {x}.__iadd__({fitting}) ; {x}.__isub__({number}) ; {x}.mul_({fitting}) ; {x}.mul_({x}) ; {floats}.div_({number})
    {x}[{box}].neg_() ; {x}[{box}].mul_({count}) ; {x}.clamp_(-1, 2) ; {x}.masked_fill_({mask}, {count})
    {x}.lt_({fitting})
    {integers}.__irshift__(1) ; {integers}.__ixor__({integer_operand}) ; {x}.fill_({number}) ; {x}.fill_({element})
    {x}.index_fill_({dim}, torch.tensor({indices}, dtype=torch.int64) % max({size}, 1), {number})
    {x}[{box}].zero_() ; {integers}.numel() and {x}.view({integer_dtype})[..., 1:2].fill_(3)
    torch.add({x}, {y}, out={x}.new_empty(0)) ; torch.mul({same}, {fitting}, out={x}) ; torch.neg({twin}, out={x})
    torch.cat([{x}, {twin}], {dim}, out={x}.new_empty(0)) ; torch.stack([{twin}], out={x}[None])
    torch.index_select({twin}[None], 0, torch.tensor([0]), out={x}[None])
    {x}.__setitem__(({before}np.array({indices}) % {size},), {number}) ; {x}.__setitem__({advanced}, {twin}[{advanced}])
    {x}.__setitem__(({before}{flags},), {twin}[{before}{flags}]) ; {x}.__setitem__({x} > 0, {count})
    {x}.index_put((torch.tensor([0]),), {element}) ; {x}.__setitem__((..., {twin}.select(0, 0) > 0), {element})
    {x}.__setitem__(..., {x}[{before}slice({start}, {start} + 1)]) ; torch._foreach_mul_([{x}, {x}[{box}]], {count})
""")

REBINDING = _lines("""
    {x}.transpose_({dim}, {dim2}) ; {x}.unsqueeze_({new_dim}) ; {x}.squeeze_() ; {x}.t_()
    {x}.clone().as_strided_({window}) ; {x}.clone().resize_({x}.shape[::-1]) ; {x}.contiguous().resize_as_({same})
    setattr({x}, 'data', {x}[{box}]) or {x} ; setattr({x}, 'data', {small}) or {x} ; {x}.set_({x}[{box}])
    {x}.clone().resize_({shape}).zero_()
""")

BLOCKS = {
    "views": VIEWS,
    "copies": COPIES,
    "constants": CONSTANTS,
    "indexing": INDEXING,
    "arithmetic": ARITHMETIC,
    "writes": WRITES,
    "rebinding": REBINDING,
}

DEFERRED = _lines("""
    {floats}.sum({dim}) ; {floats}.sigmoid() ; {floats}[{box}].sigmoid_() ; {floats}.add({fitting}, alpha=0.3)
    {matrix}.float() @ {x}.float().T ; {floats}.nan_to_num().max({dim}) ; {floats}.maximum({y}) ; {floats}.cumsum({dim})
    {x}.clamp({y}, {same}) ; {x}.clamp_(max={fitting}) ; {x}.abs().amax({dim}, True) * {x} ; {x}.argsort({dim}, True)
    {x}.gather({dim}, {twin}.argmin({dim}, True)) ; {x}.topk(1, {dim}) ; {integers}.sum({dims}) ; {x}.any({dim})
    {floats}.exp2() ; {floats}.norm() ; torch.fft.irfft(torch.fft.rfft({floats}.float().contiguous()))
    torch.fft.ifft(torch.fft.rfft({floats}.float().contiguous())).real ; torch.max_pool1d({floats}.float(), 2)
""")

EAGER = _lines("""
    {x}.tolist() ; {x}.float().numpy().tolist() ; {x}[{box}].item() ; float({element})
    bool({x}.flatten()[:{count}]) ; int({element} > 0)
    complex({element}) ; [0, 1][({element} > 0).long()] ; format({element}, '.2f') ; torch.equal({x}, {twin})
    {x}.nonzero() ; {x}[{x} > 0] ; real({dtype}, 0, {x}.shape).copy_({x}) ; real({x}.dtype, 0, {x}.shape).add_({x})
    torch.quantize_per_tensor({integers}.float(), 0.3, 0, torch.qint8).int_repr()
    torch.inference_mode()(lambda x, p: setattr(p, 'data', x * 1) or p)({x}, torch.ones(1))
    torch.tensor([{element}, {element2}]) ; np.asarray({integers}).tolist()
    F.batch_norm({batch}.float(), torch.zeros({x}.shape[1]), torch.ones({x}.shape[1]))
    {x}.tensor_split(leaf(torch.bool, {count}, [2]).long(), {dim}) ; setattr(p := torch.ones(1), 'data', {x} * 1) or p
    setattr(p := torch.ones(1), 'data', {x}) or p[{box}].fill_({count}).tolist() ; {integers}[{box}].numpy().fill(1)
    real({x}.dtype, 0, [1]).set_({x}[{box}]).zero_().tolist() ; {x}.set_(real({x}.dtype, 0, {shape}))
""")

DRAWS = [
    f"torch.manual_seed({{count}} + 9) and {draw}"
    for draw in _lines("""
    {floats}.normal_(1, 2) ; {floats}[{box}].uniform_() ; {x}.random_() ; {x}.random_(2) ; {x}[{box}].random_(0, 2)
    {x}.bernoulli_(0.3) ; {x}.bernoulli_(({twin} > 0) * 0.7) ; torch.bernoulli(torch.full_like({floats}, 0.5))
    {floats}.exponential_() ; {floats}.geometric_(0.4) ; {floats}.cauchy_() ; {floats}.log_normal_()
    torch.rand_like({floats}) ; torch.randn_like({floats}) ; torch.randint_like({x}, 2) ; F.dropout({floats}, 0.3)
    symbolically(lambda: torch.rand({shape})) ; symbolically(lambda: torch.randn({shape}, generator=torch.Generator()))
    {floats}.normal_(generator=torch.Generator()) + torch.rand(1)
""")
]

QUESTIONS = _lines("""
    {x}.is_same_size({y}) ; {x}.is_pinned() ; {x}.is_contiguous() ; {x}.is_set_to({x}.view_as({x}))
    {x}.is_set_to({x} * 2)
    {x}.new_tensor([1, 0]) ; {x}.new([1, 0]) ; len({x}) ; {x}.size({dim}) ; tuple({x}.size()) ; {x}.numel() ; {x}.dim()
    {x}.element_size() ; {x}.nbytes ; {x}.type() ; {x}.device ; {x}.is_cpu ; {x}.is_meta ; {x}.is_floating_point()
""")

EVERYTHING = [*(template for family in BLOCKS.values() for template in family), *DEFERRED, *EAGER, *DRAWS, *QUESTIONS]
