package etcd

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	operatorPoll    = 100 * time.Millisecond
	operatorTimeout = 5 * time.Second // for one call
	// orderLifetime keeps an order that no leader took from being obeyed much later.
	orderLifetime = 30 * time.Second
)

var (
	// ErrUnavailable marks a call that etcd did not answer, or refused.
	ErrUnavailable = errors.New("etcd")
	// ErrConflict marks an edit that somebody else's has overtaken.
	ErrConflict = errors.New("the routing document has changed")

	errOrderWaits = errors.New("the leader did not take up the order in time; an order waits until every proxy has drained the plan, " +
		"so mend or stop any that status shows as behind")
)

// An Operator looks at a fleet and steers it from outside, without joining.
type Operator struct {
	config config.Etcd
	keys   keys
	client *clientv3.Client
}

// NewOperator connects to a fleet's etcd.
func NewOperator(ctx context.Context, cfg config.Etcd) (*Operator, error) {
	dialer, err := newDialer(cfg, nil)
	if err != nil {
		return nil, err
	}
	o := &Operator{config: cfg, keys: newKeys(cfg.Prefix)}
	if o.client, err = dialer.dial(ctx); err != nil {
		return nil, o.explain(err)
	}
	return o, nil
}

// Close ends the connection.
func (o *Operator) Close() { _ = o.client.Close() }

// Survey reads the whole fleet.
func (o *Operator) Survey(ctx context.Context) (fleet.Survey, error) {
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	response, err := o.client.Get(ctx, o.keys.election, clientv3.WithRange(through(o.keys.routing)))
	if err != nil {
		return fleet.Survey{}, o.explain(err)
	}
	d := decoder{keys: o.keys}
	d.refresh(byKey(response.Kvs))
	return d.Survey, d.planErr
}

// Replace stores a routing document if the stored one is still at a revision,
// which is 0 for none.
func (o *Operator) Replace(ctx context.Context, revision int64, text string) (plan.Document, error) {
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	key := o.keys.routing
	response, err := o.client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", revision)).
		Then(clientv3.OpPut(key, text)).Commit()
	switch {
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		return plan.Document{}, o.explain(err)
	case err != nil:
		return plan.Document{}, fmt.Errorf("%w; the write may have happened, so check status", o.explain(err))
	case !response.Succeeded:
		return plan.Document{}, fmt.Errorf("%w since revision %d, so nothing was written; run plan again", ErrConflict, revision)
	}
	return plan.Document{Revision: response.Header.Revision, Text: text}, nil
}

// Give has the leader take up an order, and returns its refusal if it does not.
func (o *Operator) Give(ctx context.Context, order plan.Order) error {
	if survey, err := o.Survey(ctx); err != nil {
		return err
	} else if survey.Leader == "" {
		return fmt.Errorf("no proxy is running under %s", o.config.Prefix)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, orderLifetime, errOrderWaits)
	defer cancel()
	lease, err := o.client.Grant(ctx, int64(orderLifetime.Seconds()))
	if err != nil {
		return o.explain(err)
	}
	defer func() { _, _ = o.client.Revoke(ctx, lease.ID) }() // else it expires

	order.ID = fleet.Nonce()
	key := o.keys.order
	response, err := o.client.Txn(ctx).If(absent(key)).Then(clientv3.OpPut(key, plan.Encode(&order), clientv3.WithLease(lease.ID))).Commit()
	if err != nil {
		return o.explain(err)
	}
	if !response.Succeeded {
		return errors.New("another operator's order is waiting for the leader; try again")
	}
	return o.awaitReceipt(ctx, order.ID)
}

func (o *Operator) awaitReceipt(ctx context.Context, id string) error {
	for ; ; wakeup.Sleep(ctx, operatorPoll) {
		switch survey, err := o.Survey(ctx); {
		case err != nil && ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
			return err
		case survey.Plan == nil || survey.Plan.Receipt.ID != id:
		case survey.Plan.Receipt.Refusal != "":
			return errors.New(survey.Plan.Receipt.Refusal)
		default:
			return nil
		}
	}
}

// Forget takes a vanished proxy off the roster, on the operator's word that it has stopped.
func (o *Operator) Forget(ctx context.Context, id string) (found bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	response, err := o.client.Txn(ctx).
		If(absent(o.keys.members+id), clientv3.Compare(clientv3.CreateRevision(o.keys.roster+id), ">", 0)).
		Then(clientv3.OpDelete(o.keys.roster + id)).Commit()
	return err == nil && response.Succeeded, o.explain(err)
}

func (o *Operator) explain(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New(strings.Replace(err.Error(), context.DeadlineExceeded.Error(), "no answer", 1))
	}
	return fmt.Errorf("%w at %s: %w", ErrUnavailable, strings.Join(o.config.Endpoints, ","), err)
}
