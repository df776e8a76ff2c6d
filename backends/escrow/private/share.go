package private

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"filippo.io/age"
	"github.com/cloudflare/circl/group"
	"github.com/cloudflare/circl/secretsharing"
)

const (
	sharePrefix = "kms-gateway-share:"
	// shareLayout has the version, the key's name, the threshold, the number and the value, with spaces for colons.
	shareLayout = "kms-gateway-share 1 %s %d %d %x"
	maxShares   = 255

	// The secret is the text of the key after keyPrefix, as a big-endian number. The scalars of P-521 are the
	// library's one field that holds it; the curve plays no part.
	keyPrefix  = "AGE-SECRET-KEY-1"
	secretSize = 58
	scalarSize = 66
)

// share is one point of a key's Shamir polynomial. docs/reference/formats.md fixes its text.
type share struct {
	key               string
	threshold, number uint
	value             group.Scalar
	file              string
}

// GenerateShares returns the public half of a new key, and count files of which any threshold give the private half.
func GenerateShares(count, threshold uint) (recipient string, files [][]byte, err error) {
	if threshold < 2 || threshold > count || count > maxShares {
		return "", nil, fmt.Errorf("%d of %d shares will not do: give a threshold of at least 2, "+
			"and from that many to %d shares", threshold, count, maxShares)
	}
	id, err := age.GenerateX25519Identity()
	if err != nil {
		return "", nil, err
	}
	key, err := parseKey(id.String())
	if err != nil {
		return "", nil, err
	}
	padded := append(make([]byte, scalarSize-secretSize, scalarSize), strings.TrimPrefix(id.String(), keyPrefix)...)
	defer clear(padded)
	secret := group.P521.NewScalar()
	if err := secret.UnmarshalBinary(padded); err != nil {
		return "", nil, err
	}
	for i, point := range secretsharing.New(rand.Reader, threshold-1, secret).Share(count) {
		value, err := point.Value.MarshalBinary()
		if err != nil {
			return "", nil, err
		}
		body := strings.ReplaceAll(fmt.Sprintf(shareLayout, key.Info().Key, threshold, i+1, value), " ", ":")
		files = append(files, fmt.Appendf(nil, "# Share %d of %d of an escrow key. Give any %d to "+
			"\"kms-gatewayctl recover --escrow-identity\".\n# public key: %s\n%s\n",
			i+1, count, threshold, key.Recipient(), withChecksum(body)))
	}
	return key.Recipient(), files, nil
}

func withChecksum(body string) string {
	return fmt.Sprintf("%s:%08x", body, crc32.ChecksumIEEE([]byte(body)))
}

func parseShare(text, file string) (share, error) {
	damaged := errors.New("the share is damaged; give another copy of it, or another share")
	body := text[:max(0, strings.LastIndex(text, ":"))]
	if withChecksum(body) != text {
		return share{}, damaged
	}
	if !strings.HasPrefix(body, sharePrefix+"1:") {
		return share{}, errors.New("the share has an unknown version; use the release of kms-gatewayctl that made it")
	}
	s := share{value: group.P521.NewScalar(), file: file}
	var value []byte
	_, err := fmt.Sscanf(strings.ReplaceAll(body, ":", " "), shareLayout, &s.key, &s.threshold, &s.number, &value)
	if err != nil || s.threshold < 2 || s.number == 0 || s.value.UnmarshalBinary(value) != nil {
		return share{}, damaged
	}
	return s, nil
}

// shares are distinct shares of one key.
type shares []share

func (set shares) enough() bool { return uint(len(set)) >= set[0].threshold }

func (set shares) files() (files []string) {
	for _, s := range set {
		files = append(files, s.file)
	}
	return slices.Compact(files)
}

func (set shares) String() string { return strings.Join(set.files(), ", ") }

// byKey sorts shares into a set for each key, the largest first. It leaves out repeats, and its error names one.
func byKey(all []share) (sets []shares, repeated error) {
	for _, s := range all {
		i := slices.IndexFunc(sets, func(set shares) bool { return set[0].key == s.key })
		if i < 0 {
			sets = append(sets, shares{s})
		} else if j := slices.IndexFunc(sets[i], func(other share) bool { return other.number == s.number }); j < 0 {
			sets[i] = append(sets[i], s)
		} else {
			repeated = fmt.Errorf("share %d is given twice, in %s and in %s; give each share once",
				s.number, sets[i][j].file, s.file)
		}
	}
	slices.SortStableFunc(sets, func(a, b shares) int { return cmp.Compare(len(b), len(a)) })
	return sets, repeated
}

// combineAll returns the keys that the shares make. Every share must take part in one.
func combineAll(all []share) (keys []Key, err error) {
	sets, err := byKey(all)
	if err != nil {
		return nil, err
	}
	for i, set := range sets {
		if i > 0 && !set.enough() {
			return nil, fmt.Errorf("%s: a share of another key, escrow:%s, than that of %s, escrow:%s; "+
				"give enough shares of one key", set, set[0].key, sets[0], sets[0][0].key)
		}
	}
	for _, set := range sets {
		key, err := set.combine()
		if err != nil {
			return nil, err
		}
		keys = append(keys, key)
	}
	return keys, nil
}

// combine also makes the key with each share beyond the threshold, so that a drill proves every share that it is given.
func (set shares) combine() (key Key, err error) {
	name, threshold := set[0].key, set[0].threshold
	if !set.enough() {
		return nil, fmt.Errorf("too few shares of escrow:%s: it takes %d, and has %d (%s); give %d more",
			name, threshold, len(set), set, threshold-uint(len(set)))
	}
	for _, last := range set[threshold-1:] {
		quorum := append(slices.Clone(set[:threshold-1]), last)
		key, err = quorum.interpolate()
		if err != nil || key.Info().Key != name {
			return nil, fmt.Errorf("the shares in %s do not make escrow:%s, so one was altered; try other shares",
				quorum, name)
		}
	}
	return key, nil
}

func (set shares) interpolate() (Key, error) {
	var points []secretsharing.Share
	for _, s := range set {
		id := group.P521.NewScalar().SetUint64(uint64(s.number))
		points = append(points, secretsharing.Share{ID: id, Value: s.value})
	}
	secret, err := secretsharing.Recover(uint(len(set))-1, points)
	if err != nil {
		return nil, err
	}
	padded, err := secret.MarshalBinary()
	if err != nil {
		return nil, err
	}
	defer clear(padded)
	return parseKey(keyPrefix + string(padded[scalarSize-secretSize:]))
}
