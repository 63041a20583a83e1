"""A toy encoding that shares nothing with the packed one: each slice goes through zlib."""

import struct
import zlib

import torch

from torch_arfuse.encodings import Code

HEADER = struct.Struct("iffi")  # the size, the largest shares of terms and of sums, any overflow


class Zipped(Code):
    dtypes = frozenset([torch.float32, torch.bfloat16])
    header_bytes = HEADER.size
    encoded = 0

    def most_bytes(self, values, slices):
        return values.nbytes // slices // 16 * 16 + 64

    def sizes(self, messages):
        return [header[0] for header in headers(messages)]

    def encode(self, chunk, outbox, skip=-1):
        self._write(chunk, [part * chunk.before for part in slices_of(chunk)], outbox, 0, [0, 0, 0])

    def reduce(self, chunk, index, inbox, place, into):
        told, total = told_by(inbox), slices_of(chunk)[index] * chunk.before
        if not told[-1]:
            terms = [unzipped(m, total).float() for i, m in enumerate(inbox) if i != place]
            total = sum([*terms[:place], total.float(), *terms[place:]]).to(total.dtype)
        if into.dtype == torch.uint8:
            self._write(chunk, [total], into, 1, told)
        elif report(chunk, told):
            into.copy_(total * chunk.after)

    def decode(self, chunk, inbox, skip=-1):
        if report(chunk, told_by(inbox)):
            for index, (message, part) in enumerate(zip(inbox, slices_of(chunk), strict=True)):
                if index != skip:
                    part.copy_(unzipped(message, part) * chunk.after)

    def _write(self, chunk, parts, outbox, hop, told):
        Zipped.encoded += 1
        zipped = [zlib.compress(part.view(torch.uint8).cpu().numpy(), 1) for part in parts]
        most, room = HEADER.size + max(map(len, zipped)), outbox.shape[-1]
        told[hop] = max(told[hop], most / self.most_bytes(chunk.values, chunk.slices))
        told[-1] |= most > room
        for message, data in zip(outbox.view(-1, room), zipped, strict=True):
            data = bytearray(HEADER.pack(HEADER.size + len(data), *told) + data)[:room]
            message[: len(data)] = torch.frombuffer(data, dtype=torch.uint8)


def slices_of(chunk):
    values = chunk.values
    return values.unbind() if values.ndim == 2 else values.tensor_split(chunk.slices)


def headers(messages):
    return [HEADER.unpack(message[: HEADER.size].cpu().numpy()) for message in messages]


def told_by(inbox):
    return [max(column) for column in zip((0, 0, 0, 0), *headers(inbox), strict=True)][1:]


def report(chunk, told):
    chunk.outcome.copy_(torch.tensor([*told, 0, told[-1]]))
    return not told[-1]


def unzipped(message, like):
    data = bytearray(zlib.decompress(message[HEADER.size :].cpu().numpy()))
    return torch.frombuffer(data, dtype=like.dtype).to(like.device)
