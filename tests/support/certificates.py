"""A throwaway certificate authority."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.cert = self._sign(name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, host):
        """The paths of a certificate for this name, and of its key."""
        key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
        path = self._folder / f"{self._name}-{host}.key"
        path.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return self._sign(host, key, x509.SubjectAlternativeName([x509.DNSName(host)])), path

    def _sign(self, subject, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        issuer, holder = (x509.Name.from_rfc4514_string(f"CN={name}") for name in (self._name, subject))
        builder = x509.CertificateBuilder(
            issuer, holder, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        path = self._folder / f"{self._name}-{subject}.pem"
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return path
