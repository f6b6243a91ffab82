"""Linearly homomorphic encryption of polynomials over a ring of t = 2^k elements.

SEAL generates the keys and all ciphertexts, as BFV encryptions of zero, and does all polynomial
arithmetic. Its plaintexts are limited to 60 bits, so a message m is added here, as floor(q m / t).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tenseal import sealapi

from mpc.errors import PartyError
from mpc.lattice.parameters import LIMB_BITS, PRIME_BITS, LatticeParameters
from mpc.lattice.residues import RnsBasis
from mpc.lattice.serialization import SEED_BYTES, SealSerializer
from mpc.ot.link import HolderLink
from mpc.randomness import PseudorandomGenerator, generate_seed
from mpc.ring import RingArray

_SPECIAL_BITS = 30


class BfvScheme:
    """Holds this holder's secret key and the peer's public key. Construction takes one round."""

    def __init__(self, link: HolderLink, parameters: LatticeParameters) -> None:
        self._link, self.parameters, self._serializer = link, parameters, SealSerializer()
        sizes = [PRIME_BITS] * parameters.prime_count + [_SPECIAL_BITS]
        moduli = sealapi.CoeffModulus.Create(parameters.degree, sizes)
        primes = [modulus.value() for modulus in moduli]
        self._top_basis = RnsBasis(primes[:-1])
        self._low_basis = RnsBasis(primes[: parameters.result_prime_count])
        # SEAL evaluates without a context's last prime, so keys use a context that omits it.
        self._context = _create_context(parameters.degree, moduli, levels=True)
        key_context = _create_context(parameters.degree, moduli[:-1], levels=False)
        level = self._context.first_context_data()
        self._top_level = level.parms_id()
        for _ in range(parameters.prime_count - parameters.result_prime_count):
            level = level.next_context_data()
        self._low_level, self._evaluator = level.parms_id(), sealapi.Evaluator(self._context)
        generator, self._secret = sealapi.KeyGenerator(key_context), sealapi.Plaintext()
        key = generator.secret_key()  # Its `data` does not keep it alive.
        self._evaluator.mod_switch_to(key.data(), self._low_level, self._secret)
        self._local_encryptor = sealapi.Encryptor(key_context, key)
        public = sealapi.PublicKey()
        generator.create_public_key(public)
        residues = link.exchange_array("lattice key", self._serializer.extract_residues(public)[0])
        peer_key = self._load_peer_ciphertext(key_context, self._top_level, residues, key=True)
        self._peer_encryptor = sealapi.Encryptor(key_context, peer_key)
        self._mask_prg = PseudorandomGenerator(generate_seed(), "lattice masks")
        self._noise_prg = PseudorandomGenerator(generate_seed(), "lattice noise")
        self._limb_weight = self.encode_plaintext(np.array([1 << LIMB_BITS], np.int64))

    def encrypt_polynomial(self, message: RingArray) -> list[RingArray]:
        """Encrypt the polynomial `message` under this holder's key; return the arrays to send."""
        zero = self._local_encryptor.encrypt_zero_symmetric(self._top_level)
        (c0,), seed = self._serializer.extract_residues(zero)
        c0, length = c0.copy(), len(message)
        scaled = self._top_basis.scale_up(self.parameters.ring, message)
        c0[:, :length] = self._top_basis.add(c0[:, :length], scaled)
        return [c0, seed]

    def receive_ciphertext(self, limb_count: int) -> list[Any]:
        """Receive the peer's ciphertext, and return it times the weight of each plaintext limb."""
        shape = 1, self.parameters.prime_count, self.parameters.degree
        c0 = self._link.receive_array(shape, np.uint64)
        seed = self._link.receive_array((SEED_BYTES,), np.uint8)
        multiples = [self._load_peer_ciphertext(self._context, self._top_level, c0, seed)]
        self._evaluator.transform_to_ntt_inplace(multiples[0])
        while len(multiples) < limb_count:
            multiples.append(self.add_product(None, multiples[-1], self._limb_weight))
        return multiples

    def encode_plaintext(self, coefficients: RingArray) -> Any:
        """Encode a polynomial with int64 `coefficients` up to 2^LIMB_BITS, not all zero."""
        elements = coefficients.view(np.uint64) & (4 << LIMB_BITS) - 1
        plain = self._serializer.load_plaintext(self._context, elements)
        self._evaluator.transform_to_ntt_inplace(plain, self._top_level)
        return plain

    def add_product(self, total: Any | None, ciphertext: Any, plain: Any) -> Any:
        product = sealapi.Ciphertext()
        self._evaluator.multiply_plain(ciphertext, plain, product)
        if total is not None:
            self._evaluator.add_inplace(product, total)
        return product

    def mask_result(
        self, total: Any | None, indices: RingArray
    ) -> tuple[list[RingArray], RingArray]:
        """Return the arrays to send for the coefficients at `indices`, and this holder's shares.

        A fresh encryption of zero rerandomises c1. Each coefficient gets a uniform mask and
        flooding noise. Only the coefficients of c0 at `indices` are sent, so the others cannot be
        decrypted.
        """
        ring, result = self.parameters.ring, self._encrypt_zero()
        if total is not None:
            self._evaluator.transform_from_ntt_inplace(total)
            self._evaluator.add_inplace(result, total)
        share = self._mask_prg.draw_array(indices.shape, ring.dtype)
        mask = self._top_basis.scale_up(ring, ring.subtract(ring.from_int(0), share))
        blinding = np.zeros((2, self.parameters.prime_count, self.parameters.degree), np.uint64)
        blinding[0][:, indices] = self._top_basis.add(mask, self._draw_flooding_noise(len(indices)))
        ciphertext = self._serializer.load_ciphertext(self._context, self._top_level, blinding)
        self._evaluator.add_inplace(result, ciphertext)
        self._evaluator.mod_switch_to_inplace(result, self._low_level)
        (c0, c1), _ = self._serializer.extract_residues(result)
        return [c0[:, indices], c1], share

    def decrypt_results(self, index_sets: Sequence[RingArray]) -> list[RingArray]:
        """Receive and decrypt the peer's result for each of `index_sets`: this holder's shares."""
        phases = self._compute_phases(index_sets)
        elements = self._low_basis.scale_down(self.parameters.ring, np.concatenate(phases, axis=1))
        offsets = np.cumsum([len(indices) for indices in index_sets[:-1]], dtype=int)
        return np.split(elements, offsets)

    def _compute_phases(self, index_sets: Sequence[RingArray]) -> list[RingArray]:
        """Return c0 + c1 s for each result. One SEAL ciphertext carries two c1 at a time."""
        prime_count, phases = self.parameters.result_prime_count, []
        for start in range(0, len(index_sets), 2):
            pair, c0s = index_sets[start : start + 2], []
            c1s = np.ones((2, prime_count, self.parameters.degree), np.uint64)
            for index, indices in enumerate(pair):
                c0s.append(self._link.receive_array((prime_count, len(indices)), np.uint64))
                c1s[index] = self._link.receive_array(c1s.shape[1:], np.uint64)
            primes_column = np.array(self._low_basis.primes, np.uint64)[:, None]
            if not c1s[1].any() or any((c0 >= primes_column).any() for c0 in c0s):
                raise self._create_ciphertext_error()
            ciphertext = self._load_peer_ciphertext(self._context, self._low_level, c1s)
            self._evaluator.transform_to_ntt_inplace(ciphertext)
            self._evaluator.multiply_plain_inplace(ciphertext, self._secret)
            self._evaluator.transform_from_ntt_inplace(ciphertext)
            products, _ = self._serializer.extract_residues(ciphertext)
            for c0, product, indices in zip(c0s, products, pair, strict=False):
                phases.append(self._low_basis.add(c0, product[:, indices]))
        return phases

    def _encrypt_zero(self) -> Any:
        zero = sealapi.Ciphertext()
        self._peer_encryptor.encrypt_zero(self._top_level, zero)
        return zero

    def _draw_flooding_noise(self, count: int) -> RingArray:
        """Return the residues of `count` uniform integers of `flood_bits` bits, centred on zero."""
        bits = self.parameters.flood_bits
        limbs = self._noise_prg.draw_array((count, -(-bits // 32)), np.uint32)
        limbs[:, -1] >>= -bits % 32
        return self._top_basis.reduce_limbs(limbs, offset=-(1 << bits - 1))

    def _load_peer_ciphertext(self, *parts: Any, key: bool = False) -> Any:
        """Call `SealSerializer.load_ciphertext` on peer data; raise PartyError if it is invalid."""
        try:
            return self._serializer.load_ciphertext(*parts, key=key)
        except RuntimeError:
            raise self._create_ciphertext_error() from None

    def _create_ciphertext_error(self) -> PartyError:
        return PartyError(f"{self._link.peer} sent an invalid ciphertext")


def _create_context(degree: int, moduli: list[Any], *, levels: bool) -> Any:
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(degree)
    parameters.set_coeff_modulus(moduli)
    parameters.set_plain_modulus(sealapi.Modulus(4 << LIMB_BITS))
    return sealapi.SEALContext(parameters, levels, sealapi.SEC_LEVEL_TYPE.TC128)
